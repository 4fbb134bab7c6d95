"""`DecodeStep`, and the two small kernels that only it launches."""
