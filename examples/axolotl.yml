# axolotl train examples/axolotl.yml
# Put your own files in place of these three. They are trained on in this order, each one shuffled.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
datasets:
  - {path: easy.jsonl, type: chat_template}
  - {path: medium.jsonl, type: chat_template}
  - {path: hard.jsonl, type: chat_template}

plugins: [curriculum_sampler.integrations.axolotl.CurriculumPlugin]
curriculum: {by: dataset}

output_dir: curriculum-run
seed: 42  # without one, Axolotl shuffles its rows anew each time that it prepares them
sequence_len: 512
sample_packing: true
attn_implementation: sdpa
micro_batch_size: 2
num_epochs: 1
optimizer: adamw_torch
learning_rate: 0.00002
