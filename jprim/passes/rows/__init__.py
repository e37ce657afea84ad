"""Row programs: one kernel for dense layers and what lies between them, or for a whole scan."""
