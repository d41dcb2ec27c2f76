import torch
from hypothesis import given
from hypothesis import strategies as st

from din_cocoa import clip_model
from din_cocoa.encoders import backbones, text_packing

PROMPTS = st.lists(st.sampled_from(["a", "fox", "!"]), max_size=5).map(" ".join)


def test_packing_drops_padding_and_shared_prefixes():
    x = torch.tensor([[1.0, 2, 9, 0], [1, 2, 3, 9], [1, 4, 3, 9]])[..., None]
    ends = torch.tensor([2, 3, 3])
    computed, sources = text_packing.pack_tokens(x, ends)
    assert computed.tolist() == [0, 1, 2, 6, 7, 9, 10, 11]
    assert sources.tolist() == [[0, 1, 2, 0], [0, 1, 3, 4], [0, 5, 6, 7]]
    computed, _ = text_packing.pack_tokens(x.requires_grad_(), ends)
    assert computed.tolist() == [0, 1, 2, *range(4, 12)]


def test_features_and_gradients_match_open_clip(create_tiny_clip):
    oracle, file = create_tiny_clip()
    encoder = backbones.Backbone(file, torch.device("cpu")).clip
    assert encoder.optimized_text_model.state_dict().keys() == encoder.model.state_dict().keys()

    @given(st.lists(PROMPTS, min_size=1, max_size=8), st.booleans())
    def check_prompts(texts, is_packed):
        model = encoder.optimized_text_model if is_packed else encoder.model
        tokens = clip_model.tokenize(texts)
        ends = tokens.argmax(1)
        embeddings, oracle_embeddings = (model.text.tokens[tokens].requires_grad_() for _ in "ab")
        with oracle.token_embedding.register_forward_hook(lambda *_: oracle_embeddings):
            expected = oracle.encode_text(tokens)
        features = model.text(embeddings, ends)
        for actual in (model.encode_text(tokens), model.text(embeddings.detach(), ends), features):
            torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
        loss = features.square().mean() + expected.square().mean()
        gradients = torch.autograd.grad(loss, [embeddings, oracle_embeddings])
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)

    check_prompts()
