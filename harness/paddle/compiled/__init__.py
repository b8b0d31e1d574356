"""Working with ``to_static`` and the PIR programs that it builds."""
