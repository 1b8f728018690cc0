"""The live status page at `/status`, and the data that it and `twostroke status` show."""
