//! The Vulkan backend as a plugin file.

plimsoll_backend_api::export_backend!(plimsoll_vulkan::table);
