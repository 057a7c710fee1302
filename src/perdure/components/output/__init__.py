"""Output: deciding that a reply is the answer, and holding it to a contract."""
