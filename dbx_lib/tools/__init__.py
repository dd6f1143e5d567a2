"""What the commands do, other than training: a file or a folder for each, with its report."""
