"""One case, from options and a baseline's values to a result. It never touches the store."""
