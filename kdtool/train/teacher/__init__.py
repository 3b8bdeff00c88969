"""Teacher inference, precision, caching and head adaptation."""
