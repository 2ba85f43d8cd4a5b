# Turns a Bucket into a BucketV2, with its versioning and its encryption as resources of their own.
apiVersion: stateshift.dev/v1alpha1
kind: StateRefactor
metadata:
  name: bucket-v2
spec:
  storeRef: {name: prod}
  stack: test/test
  approval: Manual
  restructure:
    - root: {type: "aws:s3/bucket:Bucket", name: tested-resource}
      resources:
        - key: bucket
          from: {type: "aws:s3/bucket:Bucket", name: tested-resource}
          type: "aws:s3/bucketV2:BucketV2"
          expect:
            # Nothing below carries MFA delete over, so stop if it is on.
            - {in: outputs, path: /versioning/mfaDelete, equals: false}
          edits:
            - remove: /versioning
            - remove: /serverSideEncryptionConfiguration
        - key: versioning
          splitFrom: bucket
          type: "aws:s3/bucketVersioningV2:BucketVersioningV2"
          name: versioning
          edits:
            - {set: /bucket, copy: /id}
            - set: /versioningConfiguration/status
              copy: /outputs/versioning/enabled
              map:
                - {from: true, to: Enabled}
                - {from: false, to: Disabled}
        - key: encryption
          splitFrom: bucket
          type: "aws:s3/bucketServerSideEncryptionConfigurationV2:BucketServerSideEncryptionConfigurationV2"
          name: encryption
          edits:
            - {set: /bucket, copy: /id}
            - {set: /rules, copy: /outputs/serverSideEncryptionConfiguration/rule, list: wrap}
