"""`freeze`, and how it keeps, narrows and prepares weights."""
