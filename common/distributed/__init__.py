"""The ranks of one worker: how they meet, and the link on which rank 0 leads them."""
