def token_bytes(tokenizer, tokens):
    """Each token's `bytes` in a chat's logprobs, for a SentencePiece-style tokenizer."""
    return [_bytes_of(piece) for piece in tokenizer.convert_ids_to_tokens(tokens)]


def _bytes_of(piece):
    if piece.startswith("<0x"):
        return [int(piece[3:5], 16)]
    return list(piece.replace("▁", " ").encode())
