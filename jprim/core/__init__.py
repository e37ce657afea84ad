"""What an op and a call of it are. Nothing here knows a transformation or a platform."""
