"""The nvbenjo-bench command."""
