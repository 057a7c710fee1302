"""What the tests share: a loopback model server, child processes and the promise checks."""
