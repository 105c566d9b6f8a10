#include "native.h"

PyTypeObject *memory_type, *rows_type, *operation_type, *handle_type, *scan_type;

PyObject *key_bytes(PyObject *key)
{
    if (PyUnicode_Check(key))
        return PyUnicode_AsUTF8String(key);
    if (PyBytes_Check(key) || PyByteArray_Check(key) || PyMemoryView_Check(key))
        return PyBytes_FromObject(key);

    PyObject *kind = PyObject_GetAttrString((PyObject *)Py_TYPE(key), "__name__");
    if (kind)
        PyErr_Format(PyExc_TypeError, "a key is str or bytes, not %S", kind);
    Py_XDECREF(kind);
    return NULL;
}

kvd_key key_view(PyObject *bytes)
{
    return (kvd_key){PyBytes_AsString(bytes), (size_t)PyBytes_Size(bytes)};
}

int convert_u64(PyObject *number, void *result)
{
    PyObject *whole = PyNumber_Index(number);

    if (!whole)
        return 0;
    *(uint64_t *)result = PyLong_AsUnsignedLongLong(whole);
    Py_DECREF(whole);
    return !PyErr_Occurred();
}

int convert_u32(PyObject *number, void *result)
{
    uint64_t wide;

    if (!convert_u64(number, &wide))
        return 0;
    if (wide > UINT32_MAX) {
        PyErr_Format(PyExc_OverflowError, "%S does not fit in 32 bits", number);
        return 0;
    }
    *(uint32_t *)result = (uint32_t)wide;
    return 1;
}

PyObject *text_object(const char *text)
{
    return PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "backslashreplace");
}

PyObject *error_with_text(kvd_status status, PyObject *message)
{
    PyObject *errors = message ? PyImport_ImportModule("kvd._errors") : NULL;
    PyObject *error =
        errors ? PyObject_CallMethod(errors, "error_for", "iO", status, message) : NULL;

    Py_XDECREF(errors);
    Py_XDECREF(message);
    return error;
}

/* The text is copied first, since Python code may call the library and replace it. */
PyObject *error_object(kvd_status status)
{
    return error_with_text(status, text_object(kvd_last_error()));
}

PyObject *raise_with_text(kvd_status status, PyObject *text)
{
    PyObject *error = error_with_text(status, text);

    if (error)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    return NULL;
}

PyObject *raise_status(kvd_status status)
{
    return raise_with_text(status, text_object(kvd_last_error()));
}

PyObject *none_or_raise(kvd_status status)
{
    if (status != KVD_OK)
        return raise_status(status);
    return new_none();
}

static int add_constants(PyObject *module)
{
#define ADD(name) PyModule_AddIntConstant(module, #name, KVD_##name)
    return ADD(GET) || ADD(PUT) || ADD(DELETE) || ADD(EXISTS_OP) || ADD(STAT) || ADD(TOUCH) ||
           ADD(INCR) || ADD(LOOKUP) || ADD(MAX_PIECES) || ADD(IF_ABSENT) || ADD(IF_PRESENT) ||
           ADD(IF_VERSION) || ADD(KEEP_EXPIRY) || ADD(RANGE) || ADD(ALLOCATE) || ADD(DETAILS) ||
           ADD(OK) || ADD(NOT_FOUND) || ADD(BUFFER_LENT) ||
           PyModule_AddStringConstant(module, "VERSION", kvd_version());
#undef ADD
}

/* The reference in *type is never given back. */
static int add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **type)
{
    *type = (PyTypeObject *)PyType_FromSpec(spec);
    return *type ? PyObject_SetAttrString(module, strrchr(spec->name, '.') + 1, (PyObject *)*type)
                 : -1;
}

__attribute__((visibility("default"))) PyObject *PyInit__native(void);

PyObject *PyInit__native(void)
{
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "kvd._native", .m_size = -1};
    PyObject *module = PyModule_Create(&definition);

    if (module &&
        (add_type(module, &memory_spec, &memory_type) ||
         add_type(module, &operation_spec, &operation_type) ||
         add_type(module, &handle_spec, &handle_type) || add_type(module, &scan_spec, &scan_type) ||
         add_type(module, &rows_spec, &rows_type) || add_constants(module)))
        Py_CLEAR(module);
    return module;
}
