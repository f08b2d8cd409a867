//! Record batches: views over their bytes, a builder, codecs and the old formats.
