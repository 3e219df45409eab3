"""Train a tiny CDM on one sentence, and have it continue two prompts of different lengths."""

import torch

from slotfuse.models import CDMConfigV2, CDMLanguageModelV2

SENTENCE = b"Slots keep what attention would forget. "
WINDOW = 32

torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
config = CDMConfigV2(
    vocab_size=256, n_layers=1, d_model=32, n_heads=4, n_kv_heads=2, d_ff=64, K=4, dropout=0.0
)
model = CDMLanguageModelV2(config).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

# Each row starts at another byte of the sentence, and is one longer than the model reads.
text = torch.tensor(list(SENTENCE * 2), device=device)
windows = text.unfold(0, WINDOW + 1, 1)
for step in range(1, 101):
    batch = windows[torch.randint(len(windows), (8,))]
    # With `targets` the model returns its whole loss, and never keeps the logits.
    loss = model(batch[:, :-1], targets=batch[:, 1:])
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if step % 20 == 0:
        print(f"step {step}: loss {loss.item():.3f}")

prompts = [text[:5], text[:15]]
lengths = [len(prompt) for prompt in prompts]
padded = torch.nn.utils.rnn.pad_sequence(prompts, batch_first=True)
rows = model.generate(padded, 16, temperature=0, prompt_lengths=lengths)
for row, length in zip(rows.tolist(), lengths, strict=True):
    written = bytes(row[: length + 16])
    print(written)
    assert SENTENCE.startswith(written)
