# Texts of different lengths share a batch. The mask's zeros hide the padding from the model.
padding:
  input_ids: 0
  attention_mask: 0
  token_type_ids: 0
