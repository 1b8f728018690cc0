"""OpenAI's routes: chat, completions and embeddings."""
