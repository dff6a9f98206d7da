"""Everything that differs between images, video and sound: one `Modality` each, in a folder of its own."""
