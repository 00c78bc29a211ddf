"""Getting messages and bytes from a server: the channel, deadlines and retries, checked downloads."""
