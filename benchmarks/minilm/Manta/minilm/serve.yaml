padding: {input_ids: 0, attention_mask: 0, token_type_ids: 0}
