"""What figures and notebook cards show: the arrays that `plots` draws, taken from filters."""
