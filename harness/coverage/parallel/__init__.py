"""Which statements are parallel, which of them a patch changes, and whether a comparison ran those."""
