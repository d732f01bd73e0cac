//! The HIP backend as a plugin file.

plimsoll_backend_api::export_backend!(plimsoll_hip::table);
