"""What every layer shares: tensors, requests and responses, errors, and `Servable`."""
