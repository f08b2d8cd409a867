pub mod power_cut;
