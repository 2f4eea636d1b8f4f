"""Representative text on which the int8 layers calibrate their input ranges."""

SAMPLE_TEXT = (
    "Image of a fishing boat tied up in the harbour at dawn.",
    "Video showing how the new bridge was built, from the city's archive",
    "A girl is feeding carrots to a brown horse.",
    "Photo shows police and firefighters outside a school in Chicago on Monday",
    "Two cooks are rolling dough on a wooden table.",
    "Picture of my grandmother's garden, with roses and",
    "A crowd watches a singer on a brightly lit stage.",
    "Someone is typing on a laptop next to a cup of tea.",
)
# Web text and repeated words produce larger CLIP activations than sentences, and a static range must cover them.
OUTLIER_TEXT = "Image of \"Mr. O'Neil\" (2016) - via @BBC/Getty, example.com: #1 the the of; it's 3/4 ... !? [edit]"
