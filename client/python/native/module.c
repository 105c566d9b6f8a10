#include "native.h"

PyObject *key_bytes(PyObject *key)
{
    if (PyUnicode_Check(key))
        return PyUnicode_AsUTF8String(key);
    if (PyBytes_Check(key) || PyByteArray_Check(key) || PyMemoryView_Check(key))
        return PyBytes_FromObject(key);
    return PyErr_Format(PyExc_TypeError, "a key is str or bytes, not %s", Py_TYPE(key)->tp_name);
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

PyObject *text_object(const char *text)
{
    return PyUnicode_DecodeUTF8(text, (Py_ssize_t)strlen(text), "backslashreplace");
}

PyObject *error_object(kvd_status status)
{
    /* Copy the text first: Python code that runs below may call the library and replace it. */
    PyObject *message = text_object(kvd_last_error());
    PyObject *errors = message ? PyImport_ImportModule("kvd._errors") : NULL;
    PyObject *error =
        errors ? PyObject_CallMethod(errors, "error_for", "iO", status, message) : NULL;

    Py_XDECREF(errors);
    Py_XDECREF(message);
    return error;
}

PyObject *raise_status(kvd_status status)
{
    PyObject *error = error_object(status);

    if (error)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    return NULL;
}

PyObject *none_or_raise(kvd_status status)
{
    if (status != KVD_OK)
        return raise_status(status);
    Py_RETURN_NONE;
}

static int add_constants(PyObject *module)
{
#define ADD(name) PyModule_AddIntConstant(module, #name, KVD_##name)
    return ADD(GET) || ADD(PUT) || ADD(DELETE) || ADD(EXISTS_OP) || ADD(STAT) || ADD(TOUCH) ||
           ADD(INCR) || ADD(IF_ABSENT) || ADD(IF_PRESENT) || ADD(IF_VERSION) || ADD(KEEP_EXPIRY) ||
           ADD(RANGE) || ADD(ALLOCATE) || ADD(DETAILS) || ADD(OK) || ADD(NOT_FOUND) ||
           ADD(BUFFER_LENT) || PyModule_AddStringConstant(module, "VERSION", kvd_version());
#undef ADD
}

__attribute__((visibility("default"))) PyObject *PyInit__native(void);

PyObject *PyInit__native(void)
{
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "kvd._native", .m_size = -1};
    PyObject *module = PyModule_Create(&definition);

    if (module &&
        (PyModule_AddType(module, &memory_type) || PyModule_AddType(module, &operation_type) ||
         PyModule_AddType(module, &handle_type) || PyModule_AddType(module, &scan_type) ||
         add_constants(module)))
        Py_CLEAR(module);
    return module;
}
