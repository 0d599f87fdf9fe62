"""Which box of which Hugging Face tensor lies where, and the copies between ranks and files."""
