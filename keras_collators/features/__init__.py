"""What each feature of a batch is, and how to read a batch in any form."""
