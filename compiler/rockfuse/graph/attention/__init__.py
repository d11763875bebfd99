"""The `attention` primitive, its gradient, and the products and softmax that stand for one."""
