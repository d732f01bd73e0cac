//! The CUDA backend as a plugin file.

plimsoll_backend_api::export_backend!(plimsoll_cuda::table);
