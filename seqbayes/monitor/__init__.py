"""Jobs that never finish: beliefs saved as text, a state that follows changing rows, streams, and workers."""
