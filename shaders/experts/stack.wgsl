// One part of a matrix in which the experts' channels follow each other. A part has whole experts.
override EXPERT_CHANNELS: u32;
override FIRST_EXPERT: u32;
override PART_EXPERTS: u32;

var<private> current_expert: u32; // the one that the workgroup multiplies by

// An expert's channel, counted from the start of the part.
fn stacked_channel(expert: u32, channel: u32) -> u32 { return (expert - FIRST_EXPERT) * EXPERT_CHANNELS + channel; }
