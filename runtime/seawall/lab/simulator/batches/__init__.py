"""OpenAI's and Anthropic's batch APIs. They share no code with the client that they test."""
