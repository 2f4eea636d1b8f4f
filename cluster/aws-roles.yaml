# The two instance profiles that aws.yaml names. Create them once per account:
#   aws cloudformation deploy --template-file cluster/aws-roles.yaml --stack-name zsvc-roles \
#     --capabilities CAPABILITY_NAMED_IAM --parameter-overrides Bucket=my-bucket
Parameters:
  Bucket:
    Type: String
    Description: The S3 bucket of the jobs' input and output.

Resources:
  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}
      ManagedPolicyArns:  # as in Ray's default role; the autoscaler starts and terminates the workers
        - Fn::Sub: arn:${AWS::Partition}:iam::aws:policy/AmazonEC2FullAccess
      Policies:
        - PolicyName: pass-worker-role  # EC2 requires it to start an instance with an instance profile
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: iam:PassRole
                Resource: {"Fn::GetAtt": [WorkerRole, Arn]}

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}

  BucketPolicy:  # workers write too: `zsvc train` saves its checkpoints from one
    Type: AWS::IAM::Policy
    Properties:
      PolicyName: zsvc-bucket
      Roles: [{Ref: HeadRole}, {Ref: WorkerRole}]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: s3:ListBucket
            Resource: {"Fn::Sub": "arn:${AWS::Partition}:s3:::${Bucket}"}
          - Effect: Allow
            Action: ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]
            Resource: {"Fn::Sub": "arn:${AWS::Partition}:s3:::${Bucket}/*"}

  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: zsvc-head
      Roles: [{Ref: HeadRole}]

  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: zsvc-worker
      Roles: [{Ref: WorkerRole}]
