"""The recurrent layers of hybrid models: the convolution and the gated delta rule."""
