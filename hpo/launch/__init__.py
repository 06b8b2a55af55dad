"""Put a sweep and its workers together, on this machine or on Ray."""
