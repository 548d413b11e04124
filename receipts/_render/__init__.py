"""What people read: receipts, the changes between them, and the lines that show progress."""
