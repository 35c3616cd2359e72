"""Arrays in, figures out. A panel is plain data that can draw itself, so matplotlib loads only when one does."""
