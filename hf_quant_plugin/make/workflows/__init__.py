"""The sequence of a whole job: quantize, check, export and push."""
