"""The public beliefs. Each checks what users pass in, holds a filter, and raises the warnings of its answers."""
