"""One codec per protocol: requests to bytes, and streams to replies."""
