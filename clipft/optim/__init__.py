"""The optimizers, where their state is kept, the learning rate schedule and the loss scaler."""
