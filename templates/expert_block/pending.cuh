// What the router's kernel shares with those that choose from its logits.

// The router's kernel leaves this in the place of an id that is yet to be chosen. A padding row has -1.
constexpr int PENDING = -2;

DEVICE float exp_approx(float x) { return exp2_approx(1.442695f * x); }
DEVICE float sigmoid(float x) { return rcp_approx(1.0f + exp_approx(-x)); }
