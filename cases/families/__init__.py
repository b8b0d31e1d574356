"""Every model family that has parallel code, loaded from one card's checkpoint and trained."""
