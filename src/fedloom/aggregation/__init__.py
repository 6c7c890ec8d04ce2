"""How replies become one: a sum, rules that gather, and stages around them."""
