"""The prefix cache beyond the device: host memory, and then storage that workers share."""
