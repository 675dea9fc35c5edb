# jaxrnn._cuda or jaxrnn._rocm
