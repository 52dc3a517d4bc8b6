import torch
from transformers import GPT2Config, GPT2LMHeadModel

torch.manual_seed(0)
m = GPT2LMHeadModel(
    GPT2Config(
        n_layer=1,
        n_embd=16,
        n_head=2,
        vocab_size=50,
        n_positions=32,
        eos_token_id=0,
        bos_token_id=0,
    )
).eval()
i = torch.randint(1, 50, (3, 6))
k = torch.ones_like(i)
k[0, :2] = 0
o = m.generate(
    input_ids=i,
    attention_mask=k,
    max_new_tokens=3,
    do_sample=False,
    use_cache=False,
    pad_token_id=0,
)
print(f"accuracy: {(o % 2).float().mean():.4f}")
