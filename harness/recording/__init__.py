"""The parts of seeding, recording and proving a layout that need no framework."""
