"""LoRA on experts, through PEFT. Only `lora` imports PEFT."""
