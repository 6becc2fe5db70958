"""JPEG and PNG files, sent as BYTES in place of a tensor of pixels."""
